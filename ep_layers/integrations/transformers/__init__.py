"""Expert parallelism for the mixture-of-experts models of Hugging Face transformers.

Importing it registers `"ep_layers"` as an `ep_implementation` and an `experts_implementation`.
"""

from transformers.utils.versions import require_version

require_version("transformers>=5.27", "Run: pip install --upgrade 'transformers>=5.27'")

from ep_layers.integrations.transformers.generation import serve  # noqa: E402
from ep_layers.integrations.transformers.loading import from_pretrained  # noqa: E402
from ep_layers.integrations.transformers.plugin import implementation  # noqa: E402
from ep_layers.integrations.transformers.swap import enable  # noqa: E402

__all__ = ["enable", "from_pretrained", "implementation", "serve"]
