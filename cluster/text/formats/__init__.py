"""The syntaxes of tool calls: for each, a class that reads it and gives its grammar."""
