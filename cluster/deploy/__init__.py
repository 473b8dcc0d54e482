"""The Ray Serve application: its router and stage replicas, and how they find each other."""
