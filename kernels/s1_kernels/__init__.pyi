from .indexer import mm_bpr as mm_bpr
from .indexer import mm_rpr as mm_rpr
from .indexer import mm_rrr as mm_rrr
from .indexer import reduce_rr as reduce_rr
from .indexer import softmax_inplace_r as softmax_inplace_r
from .indexer import summarize_pages as summarize_pages
from .indexer import top_k_pages as top_k_pages
