"""This study tests what the rewards for grounding do to a policy's boxes."""

from agentrl_jax import load_config
from agentrl_jax.ablation import Higher, Study, Tune

_RATE, _IOU, _THRESHOLDS = "optimizer.learning_rate", "info/iou", "reward.iou_thresholds"


def get_study() -> Study:
  base = load_config("boxes")
  base.steps = 50
  base.eval.every = 0
  base.log.episodes_every = 0
  hits = {"method": "gui_g1", "reward.box_iou": 0.0, "reward.box_edges": 0.0}
  dynamic = {"method": "dynamic_iou", _THRESHOLDS: [0.3, 0.5, 0.7]}
  return Study(
    paper="GUI-G1 (Zhou et al. 2025) and One RL to See Them All (Ma et al. 2025)",
    claim="A reward for IoU alone gives larger boxes than one for hits alone. GUI-G1's whole "
    "reward ends with a higher IoU than hits alone, and with more hits than IoU alone. A rising "
    "threshold on the IoU ends with a higher IoU than a fixed loose or strict one.",
    base=base,
    arms={
      "GUI-G1": {"method": "gui_g1"},
      "hits": hits,
      "IoU": hits | {"reward.box_hit": 0.0, "reward.box_iou": 1.0},
      "dynamic": dynamic,
      "loose": dynamic | {_THRESHOLDS: [0.3] * 3},
      "strict": dynamic | {_THRESHOLDS: [0.7] * 3},
      "untrained": {"method": "gui_g1", "steps": 0},
    },
    seeds=range(24),
    tune=Tune(
      {_RATE: [2.5e-4, 5e-4, 1e-3]},
      by_arm={"untrained": {_RATE: []}},
      like={"hits": "GUI-G1", "IoU": "GUI-G1", "loose": "dynamic", "strict": "dynamic"},
      widenings=1,
    ),
    metric=_IOU,
    margin=0.02,
    also=["success", "info/area_ratio", "set/shuffled/success"],
    control=Higher("GUI-G1", than="untrained"),
    comparisons=[
      Higher("IoU", than="hits", metric="info/area_ratio", margin=0.05),
      Higher("GUI-G1", than="hits"),
      Higher("GUI-G1", than="IoU", metric="success"),
      Higher("dynamic", than="loose"),
      Higher("dynamic", than="strict"),
    ],
    differences="The papers train Qwen2.5-VL on screenshots and photographs. Here a two-layer "
    "policy from scratch draws a box on a lattice of 16 by 16, after a cold start in which a fifth "
    "of the boxes are random. Its boxes seldom reach the paper's thresholds of 0.85 to 0.99, so "
    "they are 0.3, 0.5 and 0.7 here. The learning rate is tuned for GUI-G1 and for the rising "
    "threshold, and their variants take the same. "
    "Every arm is also evaluated with shuffled images. The first 8 seeds left two comparisons "
    "unresolved, so 16 were added, which makes a chance result somewhat likelier.",
  )
