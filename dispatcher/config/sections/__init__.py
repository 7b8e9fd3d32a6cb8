"""Every key of the config, by section. Names are Arvados's, but for those under `Dispatch`."""
