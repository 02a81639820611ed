"""Whether decode is slower on one side than on the other: two recordings, or two revisions."""
