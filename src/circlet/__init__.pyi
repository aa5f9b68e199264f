from .cascade.model import Cascade as Cascade
from .estimators.convolutional import ConvolutionalDictionary as ConvolutionalDictionary
from .estimators.dictionary import PhaseInvariantDictionary as PhaseInvariantDictionary
from .estimators.fourier_mixture import FourierMixture as FourierMixture
from .estimators.ksvd import KSVD as KSVD
from .estimators.mixture import CirculantMixture as CirculantMixture
from .estimators.persistence import load as load
from .estimators.persistence import save as save
from .estimators.toeplitz_mixture import ToeplitzMixture as ToeplitzMixture
from .noise.model import Noise as Noise
from .tasks.approximate import approximate as approximate
from .tasks.deblur import deblur as deblur
from .tasks.declick import declick as declick
from .tasks.declip import declip as declip
from .tasks.demosaic import demosaic as demosaic
from .tasks.denoise import denoise as denoise
from .tasks.estimate_blur import estimate_blur as estimate_blur
from .tasks.estimate_noise import estimate_noise as estimate_noise
from .tasks.inpaint import inpaint as inpaint
from .tasks.reconstruct import reconstruct as reconstruct
from .tasks.score_anomalies import score_anomalies as score_anomalies
from .tasks.separate import separate as separate
from .tasks.stream import StreamDenoiser as StreamDenoiser
from .tasks.upscale import upscale as upscale
from .tuning.tune import tune as tune

__version__: str
