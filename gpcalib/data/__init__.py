"""Names, units and validation of users' tables: the one place that meets pandas on the way in."""
