"""Docker's commands on containers and images that exist, with Docker's output and exit statuses."""
