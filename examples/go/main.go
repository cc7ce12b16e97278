// Command client joins two tensors on a tensorsplice server, by Run and by Stream, and checks the bytes.
package main

import (
	"bytes"
	"context"
	"fmt"
	"log"
	"os"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	pb "tensorsplice.example/client/gen/tensorsplice/v1"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) != 2 {
		log.Fatal("usage: client ADDRESS")
	}
	if err := run(os.Args[1]); err != nil {
		log.Fatal(err)
	}
}

func run(address string) error {
	conn, err := grpc.NewClient(address, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer conn.Close()
	client := pb.NewTensorServiceClient(conn)
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()

	// [[1], [2]] and [[3, 4], [5, 6]], side by side.
	request := &pb.RunRequest{
		Inputs: []*pb.Tensor{tensor([]int64{2, 1}, 1, 2), tensor([]int64{2, 2}, 3, 4, 5, 6)},
		Work:   &pb.RunRequest_Op{Op: &pb.Op{Kind: &pb.Op_Concat{Concat: &pb.Concat{Axis: 1}}}},
	}

	// This waits for a server that is still starting.
	reply, err := client.Run(ctx, request, grpc.WaitForReady(true))
	if err != nil {
		return fmt.Errorf("Run: %w", err)
	}
	if err := check("Run", reply); err != nil {
		return err
	}
	if reply, err = stream(ctx, client, request); err != nil {
		return fmt.Errorf("Stream: %w", err)
	}
	return check("Stream", reply)
}

// stream makes one request on a stream, and joins the chunks of any output that comes in chunks.
func stream(ctx context.Context, client pb.TensorServiceClient, request *pb.RunRequest) (*pb.RunResponse, error) {
	call, err := client.Stream(ctx)
	if err != nil {
		return nil, err
	}
	// If the stream has ended, Recv says why.
	_ = call.Send(&pb.StreamRequest{Id: 1, Body: &pb.StreamRequest_Run{Run: request}})
	_ = call.CloseSend()

	var result *pb.RunResponse
	for {
		message, err := call.Recv()
		if err != nil {
			return nil, err
		}
		switch body := message.Body.(type) {
		case *pb.StreamResponse_Result:
			result = body.Result
		case *pb.StreamResponse_Chunk:
			output := result.Outputs[body.Chunk.Tensor]
			output.Payload = &pb.Tensor_Data{Data: append(output.GetData(), body.Chunk.Data...)}
		case *pb.StreamResponse_Error:
			return nil, fmt.Errorf("%s (%s)", body.Error.Message, body.Error.Reason)
		}
		if message.Last {
			return result, nil
		}
	}
}

func tensor(shape []int64, data ...byte) *pb.Tensor {
	return &pb.Tensor{Dtype: pb.Dtype_DTYPE_UINT8, Shape: shape, Payload: &pb.Tensor_Data{Data: data}}
}

func check(method string, reply *pb.RunResponse) error {
	outputs := reply.GetOutputs()
	if len(outputs) != 1 || !slices.Equal(outputs[0].Shape, []int64{2, 3}) ||
		!bytes.Equal(outputs[0].GetData(), []byte{1, 3, 4, 2, 5, 6}) {
		return fmt.Errorf("%s: wrong result: %v", method, reply)
	}
	fmt.Printf("%s: shape %v, data %v\n", method, outputs[0].Shape, outputs[0].GetData())
	return nil
}
