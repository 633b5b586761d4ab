from .access import Access as Access
from .local import LocalServer as LocalServer
