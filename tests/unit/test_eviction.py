import threading

from slurm_docker.engine import images
from slurm_docker.node.images.disk import Ledger


def test_a_hold_waits_for_its_own_images_removal_alone(tmp_path, monkeypatch):
    ledger, seen = Ledger(str(tmp_path)), {}

    def hold(image_id):
        with ledger.holding(image_id, 1000):
            seen[image_id] = ledger.evictions

    late = threading.Thread(target=hold, args=["sha256:going"], daemon=True)

    def remove(*_):
        late.start()
        hold("sha256:another")
        # A hold that did not wait would get in here.
        late.join(0.1)

    monkeypatch.setattr(images, "remove", remove)
    assert ledger._remove_unless_held(None, "sha256:going", ["going:1"])
    late.join(60)
    assert seen == {"sha256:another": 0, "sha256:going": 1}
