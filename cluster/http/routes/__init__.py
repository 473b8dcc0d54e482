"""The routes that a router serves, one module for each group.

A route's docstring is its text in the OpenAPI document, so it is written for the API's users.
"""
