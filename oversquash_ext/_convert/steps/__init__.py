"""Makes only some of a layer's propagations fully adjacent."""
