"""A stand-in for LSF that really runs jobs, and answers as IBM LSF 10.1 or as volclava 2.2."""
