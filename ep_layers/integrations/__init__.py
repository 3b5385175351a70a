"""ep_layers inside other frameworks. Each module needs its framework installed."""
