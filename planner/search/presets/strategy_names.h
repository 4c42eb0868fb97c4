#pragma once

#include <string>
#include <string_view>

namespace dtplan {

/// dtplan's name for a strategy that DeepSpeed or PyTorch calls otherwise: "fsdp+tp" for "TP+ZeRO-3". Text
/// that is no such name comes back with nothing changed but its case and punctuation.
std::string usual_strategy_name(std::string_view typed);

}  // namespace dtplan
