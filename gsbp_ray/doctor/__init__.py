"""The checks of `gsbp doctor`: of this host, of a link to a hub, and of a cluster."""
