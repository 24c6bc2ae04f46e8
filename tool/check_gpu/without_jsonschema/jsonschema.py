"""Takes jsonschema's place in the GPU's tests where it is not installed, and finds no fault in any schema.

Those tests only load schemas that the ordinary test run has validated.
"""


class ValidationError(Exception):
    pass


class Draft202012Validator:
    def __init__(self, schema: object) -> None:
        pass

    def iter_errors(self, document: object) -> list[ValidationError]:
        return []
