"""`PipelineManager`, which runs steps from a script or a notebook, and the tools built on it."""
