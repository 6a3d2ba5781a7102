import numpy as np
import pytest
import torch
from transformers import BertConfig, BertModel, BertTokenizer, CLIPConfig, CLIPModel

import isofm
from isofm.conditions import text
from isofm.utils.pretrained import Pretrained

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "dark", "bright", "image"]
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
IS_BRIGHT = np.arange(64) % 2
DATA = {
    "images": (IS_BRIGHT[:, None, None, None] * np.full((4, 4, 1), 200) + 20).astype(np.uint8),
    "captions": np.array(["a dark image", "a bright image"])[IS_BRIGHT],
}


def save_encoder(model, directory):
    model.save_pretrained(directory)
    BertTokenizer({word: index for index, word in enumerate(WORDS)}).save_pretrained(directory)
    return directory


def load_encoder(directory):
    return text.SentenceEncoder(text.TextConfig.from_pretrained(Pretrained.resolve(directory, "config.json")))


@pytest.fixture(scope="module")
def encoder_directory(tmp_path_factory):
    torch.manual_seed(0)
    model = BertModel(
        BertConfig(vocab_size=len(WORDS), max_position_embeddings=32, initializer_range=0.5, **SIZES)
    )
    return save_encoder(model, tmp_path_factory.mktemp("encoder"))


@torch.no_grad()
def test_an_embedding_pools_the_first_and_last_layers_whatever_its_batch(encoder_directory):
    embeddings = load_encoder(encoder_directory).embed(
        ["dark", "a bright " * 50, "", "dark"], torch.device("cpu")
    )
    model, tokens = BertModel.from_pretrained(encoder_directory), torch.tensor([[2, 6, 3]])
    means = model.embeddings(tokens)[0].mean(0), model(tokens).last_hidden_state[0].mean(0)
    total = sum(mean / mean.norm() for mean in means)
    np.testing.assert_allclose(embeddings[[0, 3]], [(total / total.norm()).tolist()] * 2, atol=1e-6)


def test_whitening_equalizes_the_captions_directions_and_fine_tuning_adds_new_ones(encoder_directory):
    def fit(deviations):
        embeddings = np.random.default_rng(0).normal(size=(4000, 16)) * np.pad(deviations, (0, 13))
        encoder.extract_values = lambda data: embeddings.astype(np.float32)
        encoder.fit(embeddings)
        return encoder.encode(torch.tensor(embeddings).float()).std(0)[:3], encoder.encode(torch.eye(16))

    encoder = load_encoder(encoder_directory)
    deviations, parent = fit([0.5, 0.15, 0])
    assert deviations.tolist() == pytest.approx([8**0.5, 8**0.5, 0], rel=0.03)  # a mean square of 1
    torch.testing.assert_close(parent[2], parent[3])  # directions that no caption has
    deviations, tuned = fit([0.1, 0, 0.1])
    torch.testing.assert_close(tuned[:2], parent[:2], atol=1e-3, rtol=0)
    assert deviations[2] > 1


def test_a_clip_model_gives_its_text_encoder(tmp_path):
    config = CLIPConfig(text_config=SIZES | {"vocab_size": len(WORDS)}, vision_config=SIZES)
    encoder = load_encoder(save_encoder(CLIPModel(config), tmp_path))
    assert encoder.embed(["a dark image " * 50], torch.device("cpu")).shape == (1, 16)


def test_samples_follow_their_prompts_after_loading(encoder_directory, tmp_path):
    isofm.train(
        DATA,
        tmp_path / "run",
        text_encoder=encoder_directory,
        net="mlp-tiny",
        updates=80,
        post_training=0,
        batch_size=16,
    )
    samples = isofm.load(tmp_path / "run").sample(16, prompt=["a dark image", "a bright image"], seed=0)
    np.testing.assert_allclose(samples.reshape(2, -1).mean(1), [20, 220], atol=25)


def test_a_second_run_embeds_no_caption_again(encoder_directory, monkeypatch):
    data, encoder = isofm.data.read(DATA), load_encoder(encoder_directory)
    expected = encoder.extract_values(data)
    monkeypatch.delattr(text, "_embed_sentences")
    np.testing.assert_array_equal(load_encoder(encoder_directory).extract_values(data), expected)
