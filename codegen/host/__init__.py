"""What runs on the host, as data for the templates: declarations, bodies, launches and rules for sizes."""
