"""Operation definitions, `@operation`, params, tools and environments."""
