"""What the stand-in raises."""


class Fault(Exception):
    """Something that on a real GPU would be an error, undefined, or right only by luck."""


class UnknownPTX(Exception):
    """PTX with no translation. It becomes a `Fault` if a thread reaches it."""
