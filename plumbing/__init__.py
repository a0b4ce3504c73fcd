"""Infrastructure that a reader may skip. It imports the lessons; they import only plumbing.grader, except in main."""
