"""From flags, arguments and plan files to a Plan."""
