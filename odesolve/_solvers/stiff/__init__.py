"""Methods for stiff equations and DAEs. They all step a `System`."""
