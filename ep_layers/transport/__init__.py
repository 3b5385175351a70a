"""The ways in which rows travel between ranks. `link.Link` picks one for a Dispatcher."""
