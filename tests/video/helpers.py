import functools
import gc
import io

import av
import numpy as np

from benchmarks.video_files import LAYOUTS, encoded, full_decode


def video(name="h264.mp4", **changes):
    """A tiny file's bytes. They are made once for all tests, since an encoder may not give the same pixels twice."""
    return _encoded(name, *sorted(changes.items()))


@functools.cache
def _encoded(name, *changes):
    data = encoded(**LAYOUTS[name] | dict(changes))
    gc.collect()  # the encoder's threads, before anything forks
    return data


@functools.cache
def frames(name="h264.mp4", **changes):
    return full_decode(video(name, **changes))[0]


def packets(data):
    """The position and size of each packet of video, and whether it is a keyframe."""
    with av.open(io.BytesIO(data)) as file:
        return [(entry.pos, entry.size, entry.is_keyframe) for entry in file.streams.video[0].index_entries]


def copied(data, format, change, **muxing):
    """The file's video in another container. `change` takes the list of packets, and returns those to write."""
    with av.open(io.BytesIO(data)) as source, av.open(target := io.BytesIO(), "w", format, muxing) as file:
        stream = file.add_stream_from_template(source.streams.video[0])
        for packet in change([packet for packet in source.demux(video=0) if packet.size]):
            packet.stream = stream
            file.mux(packet)
    return target.getvalue()


def full_sound(data):
    """All of a file's sound, its rate, and the seconds from its start to the first picture."""
    with av.open(io.BytesIO(data)) as file:
        heard, floats = list(file.decode(audio=0)), av.AudioResampler("fltp")
        sound = np.concatenate([part.to_ndarray() for frame in heard for part in floats.resample(frame)], axis=1)
    with av.open(io.BytesIO(data)) as file:
        shown = next(file.decode(video=0)).time if file.streams.video else 0
    rate = heard[0].sample_rate
    return sound, rate, shown - heard[2].time + (heard[0].samples + heard[1].samples) / rate
