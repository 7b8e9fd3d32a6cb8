"""A VM's tags as arvados-dispatch-cloud sets them, with the root token `abc`."""

SECRET = "5e" * 20
SET_ID = "900150983cd24fb0d6963f7d28e17f72"
OWNERSHIP = {"ArvadosInstanceSetID": SET_ID}
TAGS = OWNERSHIP | {
    "ArvadosInstanceType": "small",
    "ArvadosIdleBehavior": "run",
    "ArvadosInstanceSecret": SECRET,
}
