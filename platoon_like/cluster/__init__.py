"""What the controllers of several machines send each other.

Each has a thread that sends all the others its counts, and all work out the next move from those.

A join's correction also goes to every worker, or they would pull the center back. What one bit
leaves unsent stays in the center's difference from the last mean. With more than two machines, each
averages one slice of the codes, and codes that mean again, with a remainder of its own.

Each checkpoint holds all machines' places in the data as of the last whole join, so any one can
resume them all.
"""
