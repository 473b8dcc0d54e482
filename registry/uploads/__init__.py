"""These modules get a tenant's files safely onto disk, from an upload, a folder, the hub or S3."""
