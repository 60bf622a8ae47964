"""Opens the Streamlit app at the port in its argument, as a browser does; prints its elements."""

import sys

from streamlit.proto.BackMsg_pb2 import BackMsg
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg
from websockets.sync.client import connect

address = f"localhost:{sys.argv[1]}"
url = f"ws://{address}/_stcore/stream"
with connect(url, origin=f"http://{address}", open_timeout=None) as socket:
    socket.send(BackMsg(rerun_script={}).SerializeToString())
    for frame in socket:
        message = ForwardMsg.FromString(frame)
        if message.HasField("script_finished"):
            break
        print(message.delta)
