"""Audit the published picture models that load by name, at one size, eps and budget."""

import sys
import warnings

import alma
from alma import demo

NAMES = (
    "stabilityai/sd-vae-ft-mse",
    "stabilityai/sdxl-vae",
    "stabilityai/sd-vae-ft-ema",
    "alma.demo:shown_model",
)
SIDE, EPS, STEPS = 64, 8 / 255, 40


def main(names: list[str]) -> None:
    warnings.simplefilter("ignore")
    pictures = demo.shown_crops(2).resized((SIDE, SIDE))
    print("| Model | Clean, dB | Attacked, dB | Amplification | Most to blame | Trusted |")
    print("|---|---|---|---|---|---|")
    for name in names or NAMES:
        try:
            model = alma.load(name)
        except alma.AlmaError as error:
            print(f"Left out: {error}", file=sys.stderr)
            continue
        summary = alma.audit(model, pictures, EPS, steps=STEPS).summary
        result = summary.headline
        first = result.blame[0] if result.blame and result.blame[0].confirmed else None
        blamed = f"`{first.name}`, × {first.gain:.1f}" if first else "no one layer"
        figures = summary.clean_psnr, result.attacked_psnr, result.mean_amplification
        cells = f"`{name}`", *(f"{each:.1f}" for each in figures), blamed
        print("|", " | ".join(cells), "|", "yes" if summary.trusted else "no", "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
