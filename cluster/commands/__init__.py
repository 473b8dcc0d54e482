"""The commands beside `serve` and `bench`. Those that call the REST API import no torch or Ray."""
