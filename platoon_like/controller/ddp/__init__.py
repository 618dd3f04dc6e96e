"""The controller of a DDP script's run, which only reports and passes commands on."""
