# The Dagster instance of `make ui`: it reports to no one, and opens on no dialog.
telemetry:
  enabled: false
nux:
  enabled: false
