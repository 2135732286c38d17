"""The protocols that stores, buses, models and embedders implement."""
