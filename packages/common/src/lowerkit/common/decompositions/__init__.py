"""The mathematics of the rewrites. These modules emit nodes, match no patterns and depend on no vendor."""
