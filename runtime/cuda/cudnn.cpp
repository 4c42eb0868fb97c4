#include <cudnn_frontend.h>

#include "planner/base/log.h"
#include "runtime/cuda/libraries.h"

namespace dtplan::runtime::cuda {
namespace {

namespace fe = cudnn_frontend;
using Tensor = std::shared_ptr<fe::graph::Tensor_attributes>;

void require_success(cudnnStatus_t status) {
  if (status != CUDNN_STATUS_SUCCESS) throw MachineError("cuDNN failed: {}", cudnnGetErrorString(status));
}

fe::DataType_t type_of(DType dtype) {
  if (dtype == DType::float32) return fe::DataType_t::FLOAT;
  return dtype == DType::float16 ? fe::DataType_t::HALF : fe::DataType_t::BFLOAT16;
}

/// A cuDNN graph of one operation, whose tensors are declared in the order that a Routine is given them.
class Operation {
 public:
  explicit Operation(const std::vector<gpu::TensorDescriptor>& layouts) : layouts_(layouts) {
    graph_->set_io_data_type(type_of(layouts[0].dtype))
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
  }

  fe::graph::Graph* operator->() { return graph_.get(); }

  Tensor next_input() {
    fe::graph::Tensor_attributes attributes;
    describe(attributes);
    return graph_->tensor(attributes);
  }
  void next_output(const Tensor& tensor) { describe(tensor->set_output(true)); }

  /// Null if no engine takes it.
  std::unique_ptr<gpu::Routine> build(const Streams& streams, Handle& handle) {
    if (!handle) {
      cudnnHandle_t made = nullptr;
      require_success(cudnnCreate(&made));
      handle = std::shared_ptr<cudnnContext>(made, cudnnDestroy);
    }
    auto* library = static_cast<cudnnHandle_t>(handle.get());
    fe::error_t status = graph_->validate();
    if (status.is_good()) status = graph_->build_operation_graph(library);
    if (status.is_good())
      status = graph_->create_execution_plans({fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK});
    // Tensor cores would round float32 to TF32.
    if (status.is_good() && layouts_[0].dtype == DType::float32)
      graph_->deselect_numeric_notes(
          {fe::NumericalNote_t::TENSOR_CORE, fe::NumericalNote_t::DOWN_CONVERT_INPUTS});
    if (status.is_good()) status = graph_->check_support();
    if (status.is_good()) status = graph_->build_plans();
    if (status.is_bad()) {
      logging::debug("cuDNN does not take a call on {}: {}", dtplan::to_string(layouts_[0].sizes),
                     status.get_message());
      return nullptr;
    }
    return routine_of(
        streams, graph_->get_workspace_size(),
        [graph = graph_, handle, library](Tensors tensors, gpu::Memory workspace, cudaStream_t stream) {
          std::unordered_map<int64_t, void*> by_id;
          for (int index = 0; index < count(tensors); ++index) by_id[index + 1] = tensors[index].data;
          require_success(cudnnSetStream(library, stream));
          if (fe::error_t result = graph->execute(library, by_id, workspace.data); result.is_bad())
            throw MachineError("cuDNN failed: {}", result.get_message());
        });
  }

 private:
  void describe(fe::graph::Tensor_attributes& tensor) {
    const gpu::TensorDescriptor& layout = layouts_[declared_++];
    tensor.set_uid(declared_)
        .set_dim(layout.sizes)
        .set_stride(layout.strides)
        .set_data_type(type_of(layout.dtype));
  }

  const std::vector<gpu::TensorDescriptor>& layouts_;
  std::shared_ptr<fe::graph::Graph> graph_ = std::make_shared<fe::graph::Graph>();
  int declared_ = 0;
};

template <class Attributes>
Attributes attention_attributes(const gpu::Attention& work, Operation& operation) {
  Attributes attributes;
  attributes.set_attn_scale(work.scale);
  if (work.has_bias) attributes.set_bias(operation.next_input());
  if (work.causal == gpu::Attention::top_left) attributes.set_causal_mask(true);
  if (work.causal == gpu::Attention::bottom_right) attributes.set_causal_mask_bottom_right(true);
  return attributes;
}

template <class Attributes>
Attributes convolution_attributes(const gpu::Convolution& work) {
  return Attributes().set_padding(work.padding).set_stride(work.stride).set_dilation(work.dilation);
}

}  // namespace

std::unique_ptr<gpu::Routine> prepare_attention(const gpu::Attention& work, const Streams& streams,
                                                Handle& handle) {
  Operation operation(work.tensors);
  const Tensor query = operation.next_input();
  const Tensor key = operation.next_input();
  const Tensor value = operation.next_input();
  if (work.is_backward) {
    const auto attributes = attention_attributes<fe::graph::SDPA_backward_attributes>(work, operation);
    const Tensor output = operation.next_input();
    const Tensor gradient = operation.next_input();
    const Tensor normalizers = operation.next_input();
    for (const Tensor& result :
         operation->sdpa_backward(query, key, value, output, gradient, normalizers, attributes))
      operation.next_output(result);
  } else {
    auto attributes = attention_attributes<fe::graph::SDPA_attributes>(work, operation);
    for (const Tensor& result : operation->sdpa(query, key, value, attributes.set_generate_stats(true)))
      operation.next_output(result);
  }
  return operation.build(streams, handle);
}

std::unique_ptr<gpu::Routine> prepare_convolution(const gpu::Convolution& work, const Streams& streams,
                                                  Handle& handle) {
  using namespace fe::graph;
  Operation operation(work.tensors);
  const Tensor first = operation.next_input();
  const Tensor second = operation.next_input();
  if (work.pass == gpu::Convolution::forward) {
    operation.next_output(
        operation->conv_fprop(first, second, convolution_attributes<Conv_fprop_attributes>(work)));
  } else if (work.pass == gpu::Convolution::input_gradient) {
    operation.next_output(
        operation->conv_dgrad(first, second, convolution_attributes<Conv_dgrad_attributes>(work)));
  } else {
    operation.next_output(
        operation->conv_wgrad(first, second, convolution_attributes<Conv_wgrad_attributes>(work)));
  }
  return operation.build(streams, handle);
}

std::string cudnn_version() {
  const size_t version = cudnnGetVersion();
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

}  // namespace dtplan::runtime::cuda
