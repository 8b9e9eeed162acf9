"""This folder holds what the engine does with people's own objects: Jobs, JobSets and the like."""
