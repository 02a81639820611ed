"""The fleet and workload views, which `report --html` writes and `fleet` serves."""
