"""The Ray Serve application: command line, settings, routers and stage replicas."""
