import pytest

from agentkit import Image, Task, UsageError


@pytest.mark.parametrize(
    ("images", "advice"),
    [
        ([b"\x89PNG"], r"Image\.from_bytes\(data, 'image/png'\)"),
        (b"\x89PNG", r"Image\.from_bytes"),
        (["https://example.com/a.png"], r"Image\(url\)"),
        (Image("https://example.com/a.png"), r"images=\["),
    ],
)
def test_an_image_in_another_form_is_refused_with_the_right_spelling(images, advice):
    with pytest.raises(UsageError, match=advice):
        Task("What is this?", images=images)


def test_an_image_from_bytes_travels_as_a_data_url():
    task = Task("What is this?", images=[Image.from_bytes(b"abc", "image/png")])
    assert Task.from_data(task.to_data()).images == [Image("data:image/png;base64,YWJj")]
