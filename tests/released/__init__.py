"""What earlier releases wrote and promised, checked through the public API alone.

Each module here holds a table of cases, which was run on that release and which the tests run again. A
case is what a user's program did then, so neither it nor its sample changes when the package does. Even
the names and constants of its functions count, since a state holds a digest of them.
"""
