# The files are built already, and fit any Python from 3.10 on.
%global __os_install_post %{nil}
%global _build_id_links none

Name: sdocker
Version: @VERSION@
Release: 1
Summary: Docker containers under Slurm
License: MIT
AutoReqProv: no
Requires: (python3 >= 3.10 or python3.12 or python3.11)
Requires(preun): findutils
# On RHEL 9, squashfs-tools is too old to store an image. EPEL has squashfs-tools-ng and squashfuse.
Recommends: gcc slurm-devel squashfuse squashfs-tools squashfs-tools-ng skopeo slirp4netns zstd

%description
Runs a container with only the GPUs, CPUs and memory that Slurm gave the task.
The SPANK plugin is built for the node's Slurm when the package is installed.

%install
cp -a %{tree}/. %{buildroot}

%pre
@CHECK@

%posttrans
/usr/lib/sdocker/configure

%triggerin -- slurm-devel
[ ! -e /usr/lib/sdocker/bin/python ] || /usr/lib/sdocker/configure

%preun
if [ "$1" = 0 ]; then
    /usr/lib/sdocker/deconfigure
    # rpm keeps no unchanged file, and Slurm drains a node whose prolog is missing.
    for hook in /etc/sdocker/prolog /etc/sdocker/epilog; do cp -p $hook $hook.kept; done
fi

%postun
if [ "$1" = 0 ]; then
    for hook in /etc/sdocker/prolog /etc/sdocker/epilog; do mv $hook.kept $hook; done
fi

%files
%dir /etc/sdocker
%config(noreplace) /etc/sdocker/*
%config(noreplace) /etc/logrotate.d/sdocker
/usr/bin/sdocker
/usr/lib/sdocker
/usr/lib/systemd/system/sdockerd.service
/usr/share/bash-completion/completions/sdocker
/usr/share/fish/vendor_completions.d/sdocker.fish
/usr/share/zsh/site-functions/_sdocker
/usr/share/doc/sdocker
/usr/share/man/man*/*
