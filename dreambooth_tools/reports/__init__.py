"""What a run tells about itself: progress.png, the model card and the upload."""

from dreambooth_tools.reports.card import prepare_card
from dreambooth_tools.reports.reporting import finish, show_validation, store_validation, write_reports
from dreambooth_tools.reports.sharing import create_repo
