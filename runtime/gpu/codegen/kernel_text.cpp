#include "runtime/gpu/codegen/kernel_text.h"

#include <algorithm>

#include "planner/base/text.h"
#include "runtime/gpu/codegen/formulas.h"

namespace dtplan::runtime::gpu {

KernelText::Variable KernelText::define(DType dtype, const std::string& formula, bool has_lanes) {
  const std::string name = new_name();
  if (!has_lanes) {
    line(fmt::format("{} {} = {};", type_name(dtype), name, formula));
    return {name};
  }
  line(fmt::format("{0} {1}[kLanes]; EACH_LANE {1}[lane] = {2};", type_name(dtype), name, formula));
  return {name + "[lane]", true};
}

const KernelText::Variable* KernelText::recall(const std::string& key) const {
  for (const Scope& scope : scopes_) {
    if (const auto found = scope.known.find(key); found != scope.known.end()) return &found->second;
  }
  return nullptr;
}

void KernelText::close_scope(const std::string& header) {
  const std::string body = std::move(scopes_.back().code);
  scopes_.pop_back();
  line(header + " {\n" + body + "}");
}

bool KernelText::moves_as_pack(const Pointer& pointer, const Index& offset) const {
  return offset.is_aligned_run(lanes_) &&
         pointer.place.offset % std::min(16, lanes_ * size_of(pointer.dtype)) == 0;
}

KernelText::Variable KernelText::load(const Pointer& from, const Index& offset) {
  const auto input = std::ranges::find_if(inputs_,
                                          [&](const Pointer& known) {
                                            return known.place == from.place && known.dtype == from.dtype;
                                          }) -
                     inputs_.begin();
  if (input == count(inputs_)) inputs_.push_back(from);
  note_size(offset.largest());
  const std::string single = fmt::format("load<1>(in{}, {}).at[0]", input, offset.text());
  if (const Variable* known = recall(single)) return *known;
  if (const auto within = offset.fixed_remainder(lanes_); within && from.place == across_) {
    const std::string packs = fmt::format("load<kLanes>(in{}, {})", input, (offset + -*within).text());
    if (recall(packs) == nullptr) {
      const std::string name = remember(packs, {new_name()}).text;
      line(fmt::format("Pack<{0}, kLanes> {1}[kLanes]; EACH_LANE {1}[lane] = {2};", type_name(from.dtype),
                       name, packs));
    }
    return {fmt::format("{}[lane].at[{}]", recall(packs)->text, *within), true};
  }
  if (!moves_as_pack(from, offset))
    return remember(single, define(from.dtype, single, offset.variation() == Index::with_lane));
  const std::string name = new_name();
  line(fmt::format("const auto {} = load<kLanes>(in{}, {});", name, input, offset.at_first_lane().text()));
  return remember(single, {name + ".at[lane]", true});
}

void KernelText::store(const std::string& to, const Pointer& pointer, const Index& offset,
                       const Variable& value, const std::string& condition) {
  note_size(offset.largest());
  if (!moves_as_pack(pointer, offset)) {
    line(fmt::format("if ({}) store({}, {}, Pack<{}, 1>{{{{{}}}}});", condition, to, offset.text(),
                     type_name(pointer.dtype), value.text),
         offset.variation() == Index::with_lane);
    return;
  }
  const std::string pack = new_name();
  line(fmt::format("Pack<{0}, kLanes> {1}; EACH_LANE {1}.at[lane] = {2};", type_name(pointer.dtype), pack,
                   value.text));
  line(fmt::format("if ({}) store({}, {}, {});", condition, to, offset.at_first_lane().text(), pack));
}

std::string KernelText::add_output(DType dtype) {
  outputs_.push_back(dtype);
  return fmt::format("out{}", outputs_.size() - 1);
}

std::string KernelText::finish(bool may_alias) const {
  const char* promise = may_alias ? "" : " UNALIASED";
  std::vector<std::string> parameters;
  for (int i = 0; i < count(inputs_); ++i)
    parameters.push_back(fmt::format("IN({}){} in{}", type_name(inputs_[i].dtype), promise, i));
  for (int i = 0; i < count(outputs_); ++i)
    parameters.push_back(fmt::format("OUT({}){} out{}", type_name(outputs_[i]), promise, i));
  return fmt::format("({}) {{\nusing Index = {};\nconstexpr int kLanes = {};\n{}}}\n", join(parameters, ", "),
                     largest_ < INT32_MAX ? "uint32_t" : "uint64_t", lanes_, scopes_[0].code);
}

}  // namespace dtplan::runtime::gpu
