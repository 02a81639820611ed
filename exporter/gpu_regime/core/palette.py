"""One colour for each regime, on the status page and in Grafana alike."""

from gpu_regime.core.regime.records import Regime

# Hues that stay apart under red-green colour blindness, at a lightness that suits both a white
# and a dark background. None is red or yellow, which are kept for faults and warnings.
REGIME_COLOURS = {
    Regime.COMPUTE: "#E8913A",
    Regime.MEMORY: "#4C9BE8",
    Regime.BALANCED: "#2FB596",
    Regime.LATENCY: "#D96BB0",
    Regime.IDLE: "#B4BAC4",
    Regime.UNKNOWN: "#868D99",
}
