"""Trains the demo forecaster, and writes weather.keras and model.toml beside this file.

pip install ".[tensorflow]" pvlib && python models/train_weather.py
"""

import csv
from importlib.metadata import distribution
from pathlib import Path

import keras
import numpy as np

HERE = Path(__file__).parent
DATA = "pvlib/data/723170TYA.CSV"
COLUMNS = {"temperature": "Dry-bulb (C)", "humidity": "RHum (%)", "pressure": "Pressure (mbar)"}
WINDOW = 24
UNITS = 32
EPOCHS = 80
# Days of each month, so that every part has all seasons. No window crosses from one part into another.
DAYS = {"train": range(1, 20), "validation": range(20, 24), "test": range(24, 32)}

MODEL_TOML = """\
checkpoint = "weather.keras"
default = true
window = {window}

[input]
# Hourly: degrees Celsius, percent, millibars at the station.
features = ["temperature", "humidity", "pressure"]
scaler = {{mean = {mean}, std = {std}}}

[output]
features = ["temperature"]
scaler = {{columns = ["temperature"]}}
"""


def read_windows() -> dict[str, np.ndarray]:
    """For each part, [windows, WINDOW + 1, features]: a day of readings and the hour after it."""
    with Path(distribution("pvlib").locate_file(DATA)).open(newline="") as file:
        next(file)  # The station's name and place.
        rows = list(csv.DictReader(file))
    readings = np.array([[float(row[column]) for column in COLUMNS.values()] for row in rows])
    month, day, _ = np.array([row["Date (MM/DD/YYYY)"].split("/") for row in rows], int).T
    windows = {}
    for part, days in DAYS.items():
        # The months come from different years, so no window joins two of them.
        stretches = [readings[(month == number) & np.isin(day, days)] for number in range(1, 13)]
        windows[part] = np.array(
            [hours[start : start + WINDOW + 1] for hours in stretches for start in range(len(hours) - WINDOW)]
        )
    return windows


def build(every_hour: bool) -> keras.Model:
    readings = keras.Input((None, len(COLUMNS)), name="readings")
    memory = keras.layers.GRU(UNITS, return_sequences=every_hour, name="gru")(readings)
    return keras.Model(readings, keras.layers.Dense(1, name="forecast")(memory), name="weather")


def train(windows: np.ndarray, validation: np.ndarray) -> keras.Model:
    """The loss covers every hour of a window, so that a session's first, shorter windows are forecast well too."""
    trainee = build(every_hour=True)
    batch_size = 64
    steps = EPOCHS * -(-len(windows) // batch_size)
    trainee.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, steps)), "mse")
    trainee.fit(
        windows[:, :-1],
        windows[:, 1:, :1],
        validation_data=(validation[:, :-1], validation[:, 1:, :1]),
        batch_size=batch_size,
        epochs=EPOCHS,
        callbacks=[keras.callbacks.EarlyStopping(patience=EPOCHS, restore_best_weights=True)],
        verbose=2,
    )
    model = build(every_hour=False)
    model.set_weights(trainee.get_weights())
    return model


def report(forecast: np.ndarray, test: np.ndarray) -> None:
    temperature = test[:, :, 0]
    forecasts = {
        "This GRU": forecast,
        "The same as the last hour": temperature[:, -2],
        "The last hour, plus its change": 2 * temperature[:, -2] - temperature[:, -3],
        "The same as this hour yesterday": temperature[:, 0],
    }
    print(f"{len(test)} held-out hours\n\n| Forecast | RMSE, °C | MAE, °C |\n|---|---|---|")
    for name, values in forecasts.items():
        errors = values - temperature[:, -1]
        print(f"| {name} | {np.sqrt(np.mean(errors**2)):.2f} | {np.mean(np.abs(errors)):.2f} |")


def main() -> None:
    keras.utils.set_random_seed(0)
    windows = read_windows()
    mean, std = windows["train"].mean((0, 1)).round(2), windows["train"].std((0, 1)).round(2)
    scaled = {part: ((values - mean) / std).astype("float32") for part, values in windows.items()}
    model = train(scaled["train"], scaled["validation"])
    model.save(HERE / "weather.keras")
    (HERE / "model.toml").write_text(MODEL_TOML.format(window=WINDOW, mean=mean.tolist(), std=std.tolist()))
    forecast = model.predict(scaled["test"][:, :-1], verbose=0)[:, 0] * std[0] + mean[0]
    report(forecast, windows["test"])


if __name__ == "__main__":
    main()
