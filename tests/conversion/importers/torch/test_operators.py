"""Each expression is put behind a GRU, recorded at one size, and compared with PyTorch at another."""

import pytest

from tests.conversion.graphs import assert_same, random

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore")]

# y is [batch, time, 4] and c is [batch, 4, time].
OF_EACH_FRAME = [
    "[f(y) for f in (F.relu, F.elu, F.selu, F.celu, F.silu, F.mish, F.softplus, F.softsign, F.leaky_relu, F.gelu)]",
    "[f(y * 9) for f in (F.hardsigmoid, F.hardswish, F.hardtanh, F.relu6, F.logsigmoid, F.tanhshrink, F.glu)]",
    "[f(y) for f in (torch.erf, torch.expm1, torch.log1p, torch.sin, torch.atan, torch.sign, torch.square)]",
    "[f(y * 9) for f in (torch.floor, torch.ceil, torch.trunc, torch.round)]",
    "[y * 9 % 2, (y * 9).fmod(2), y * 9 // 2, y.chunk(2, 2)[1], y.max(2, True)[0]]",
    "[F.gelu(y, approximate='tanh'), y.abs().rsqrt(), y.abs() ** 0.3, 2**y, 1 - y, y.clamp(-0.1, 0.2), y.clamp_min(0)]",
    "[torch.where(y > 0, y, 1), y.masked_fill((y < 0) & (y > -0.1), 5), torch.maximum(y, -y), (y != 0).float()]",
    "[y.softmax(-1), y.log_softmax(2), y.cumsum(2), y.logsumexp(2, True), y.prod(2, True), y.amax(2, True)]",
    "[y.var(2, keepdim=True), y.std(2, False, True), y.norm(dim=2, keepdim=True), F.normalize(y, 1, 2)]",
    "[y.flip(2), y.roll(1, 2), y[..., [3, 0]], y[..., ::2], y.repeat(1, 1, 2), F.pad(y, (1, 2), value=3)]",
    "[y.sort(2)[0], y.topk(2)[0], y.gather(2, y.argmax(2, True)), F.one_hot(y.argmin(2), 4).float()]",
    "[F.layer_norm(y, [4]), F.rms_norm(y, [4]), self.norm(c).transpose(1, 2), self.prelu(c).transpose(1, 2)]",
    "[y @ self.fc.weight.T, torch.einsum('btu,ou->bto', y, self.fc.weight), (y[..., None] * y[:, :, None]).flatten(2)]",
    "[self.conv(F.pad(c, (4, 0))).transpose(1, 2)]",
    "[(z := torch.complex(y, y.flip(2))).abs(), (z * z.conj() + z / (z + 2)).real, z.angle(), torch.exp(z).imag]",
    "[torch.fft.rfft(y).abs(), torch.fft.irfft(torch.fft.rfft(y) * 2j, 4)]",
    "[self.rnn(y)[0], self.lstm(y)[0]]",
]
ACROSS_TIME = [
    "[y.flip(1), y.cumsum(1), y.softmax(1), y - y.mean(1, True), y / y.std(1, keepdim=True), y.roll(2, 1)]",
    "[F.group_norm(c, 2).transpose(1, 2), F.instance_norm(c).transpose(1, 2)]",
    "[F.pad(c, (1, 2), mode).transpose(1, 2) for mode in ('reflect', 'replicate', 'circular')]",
    "[F.max_pool1d(c, 2).transpose(1, 2), F.avg_pool1d(c, 2).transpose(1, 2)]",
    "[F.adaptive_avg_pool1d(c, 1), F.adaptive_max_pool1d(c, 1)]",
    "[self.up(c).transpose(1, 2)]",
    "[self.attention(y, y, y)[0], F.scaled_dot_product_attention(y, y, y, is_causal=True), self.encoder(y)]",
    "[y * torch.arange(y.size(1))[:, None] / y.size(1), self.both(y)[0]]",
]
LAYERS = (
    "self.norm = nn.BatchNorm1d(4); self.norm.running_mean.uniform_(); self.prelu = nn.PReLU(4); "
    "self.conv = nn.Conv1d(4, 2, 3, dilation=2, groups=2); self.up = nn.ConvTranspose1d(4, 2, 3, 2); "
    "self.rnn = nn.RNN(4, 2, nonlinearity='relu', batch_first=True); self.lstm = nn.LSTM(4, 2, batch_first=True); "
    "self.both = nn.GRU(4, 2, 2, False, True, bidirectional=True); "
    "self.attention = nn.MultiheadAttention(4, 2, batch_first=True); "
    "self.encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)"
)


@pytest.mark.parametrize("parts", OF_EACH_FRAME + ACROSS_TIME, ids=lambda parts: parts[:40])
def test_operators_give_torchs_numbers_at_another_size(project, parts):
    source = project(f"y = self.gru(x)[0]\nc = y.transpose(1, 2)\nreturn torch.cat({parts}, 2)", LAYERS)
    converted, x = source.convert(), random(3, 11, 3)
    assert_same((converted.chunked if parts in OF_EACH_FRAME else converted.whole)(x), source(x))


def test_assignments_into_a_tensor_reach_its_views(project):
    forward = """
        y = self.gru(x)[0].clone()
        view = y[..., 1:3]
        y[..., 2] = 7
        view.mul_(2)
        y[y > 10] = 1
        return torch.cat([y, view], 2)
    """
    source, x = project(forward), random(3, 11, 3)
    assert_same(source.convert().whole(x), source(x))


def test_a_spectrum_goes_there_and_back(project):
    forward = """
        z = torch.stft(x, 4, 2, window=self.window, return_complex=True)
        gain = torch.sigmoid(self.gru(z.abs().transpose(1, 2))[0][..., :3]).transpose(1, 2)
        return torch.istft(z * gain, 4, 2, window=self.window)
    """
    source = project(forward, "self.window = torch.hann_window(4)", built="Net(), torch.zeros(2, 16)")
    x = random(3, 26)
    assert_same(source.convert().whole(x), source(x))
