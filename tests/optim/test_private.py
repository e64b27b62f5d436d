"""What we assume of torch's fused kernels. test_rules.py holds their arithmetic against torch.optim."""

import torch

from purescale.optim import private


def test_the_fused_kernels_divide_by_grad_scale_and_skip_on_found_inf():
    def ones(value=1.0, shape=(40,)):
        return torch.full(shape, value, dtype=torch.float32)

    def adam(kernel):
        options = {"beta1": 0.0, "beta2": 0.0, "eps": 1.0, "amsgrad": False}
        return lambda p, g, **more: kernel([p], [g], [ones()], [ones()], [], [ones(1, ())], **options, **more)

    def sgd(p, g, **more):
        options = {"momentum": 0.0, "dampening": 0.0, "nesterov": False, "is_first_step": False}
        private.fused_sgd_([p], [g], [], **options, **more)

    for kernel, moved in [(adam(private.fused_adam_), 0.5), (adam(private.fused_adamw_), 0.5), (sgd, 0.0)]:
        for found_inf, expected in [(0, moved), (1, 1.0)]:
            param, scalars = ones(), {"grad_scale": ones(4, ()), "found_inf": ones(found_inf, ())}
            kernel(param, ones(4), lr=ones(1, ()), weight_decay=0.0, maximize=False, **scalars)
            torch.testing.assert_close(param, ones(expected))


def test_adams_kernel_takes_a_negative_rate_and_decay_and_a_count_past_all_bias():
    param, grad, mean, square = (torch.full((40,), x, dtype=torch.float32) for x in (10.0, 4.0, 7.0, 0.0))
    count = torch.tensor(2.0**60, dtype=torch.float32)
    options = {"beta1": 0.0, "beta2": 0.75, "eps": 0.0, "amsgrad": False, "maximize": False}
    private.fused_adamw_([param], [grad], [mean], [square], [], [count], lr=-1, weight_decay=-0.5, **options)
    assert param.tolist() == [0.5 * 10 + 4 / 2] * 40
