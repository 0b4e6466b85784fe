"""The linear models that the contract test runs."""

from dubio import models

MODELS = {
    "linear": models.LinearRegression(),
    "logistic": models.LogisticRegression(),
    "multinomial": models.LogisticRegression(classes=3),
}
