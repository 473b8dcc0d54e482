"""The released table of operations by tag, now derived from the routes."""

from lorafleet.cluster.http.app import operations

OPERATIONS = {op.tag: [one for one in operations() if one.tag == op.tag] for op in operations()}
