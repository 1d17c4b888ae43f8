"""From a problem and its knobs to a plan, and from a plan to a launch."""
