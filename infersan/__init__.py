"""A sanitizer for LLM serving. Importing this package has no effect; see `plugin`."""

__version__ = "0.1.0"

TYPE_CHECKING = False  # without the cost of importing `typing`
if TYPE_CHECKING:
    from infersan.fixes.gating.gate import LayerGate as LayerGate
    from infersan.instrument.afd.stage_wire import StageWire as StageWire
    from infersan.plugin import attach as attach
    from infersan.plugin import check as check
else:
    _PUBLIC = {
        "LayerGate": "fixes.gating.gate",
        "StageWire": "instrument.afd.stage_wire",
        "attach": "plugin",
        "check": "plugin",
    }

    def __getattr__(name):
        if name not in _PUBLIC:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(__import__(f"infersan.{_PUBLIC[name]}", fromlist=[name]), name)
