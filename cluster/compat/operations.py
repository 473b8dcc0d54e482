"""The released table of operations by tag, now derived from the routes."""

from lorafleet.cluster.http.app import operations
from lorafleet.cluster.http.spec.responses import Change, Entry, Key, Listing, Page, Tenant

OPERATIONS = {op.tag: [one for one in operations() if one.tag == op.tag] for op in operations()}

# pydantic put these classes into the released module, under names such as `Page[Entry]`, and
# pickles of them look there.
for _model in (Page[Entry], Page[Change], Page[Tenant], Listing[Key]):
    globals()[_model.__name__] = _model
